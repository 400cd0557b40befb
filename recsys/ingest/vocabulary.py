"""The names that exports give to events, matched by whole words."""

import re

from recsys.ingest.kinds import ACTIONS, Action
from recsys.ingest.tables import plain

# Names that their words would get wrong or miss, without case or separators. They are those of GA4, Segment, Snowplow,
# Shopify and Amazon Personalize, and the statuses of orders.
_NAMES = {
    Action.SHOWN: """viewitemlist viewpromotion viewsearchresults productlistviewed productlistfiltered promotionviewed
        listview promoview collectionviewed emailsent emaildelivered emailopened pushsent smssent""",
    Action.VIEW: "productviewed productclicked viewitem pageview productview detailview pageping itemview",
    Action.INTENT: """addtocart addtobasket begincheckout startcheckout productadded addpaymentinfo
        addshippinginfo paymentinfoentered paymentinfosubmitted""",
    Action.SAVE: "addtowishlist productaddedtowishlist",
    Action.CONVERSION: """checkoutcompleted completed complete paid shipped delivered fulfilled processing pending
        approved authorized invoiced partiallyrefunded partiallypaid thumbsup""",
    Action.REJECTION: "notinterested notrelevant notforme thumbsdown seeless showless",
    Action.UNDO_INTENT: "removefromcart productremoved",
    Action.OTHER: "search productssearched searchsubmitted trnserror",
}
# The first row with one of the name's words decides, so "remove_from_cart" is no cart and "view_order" no order.
_WORDS = (
    (Action.OTHER, "no not non without"),
    (Action.UNDO_INTENT, "unwish unwishlist unfav unfavorite unfavourite unsave unbookmark unfollow"),
    (
        Action.UNDO_CONVERSION,
        """return returned returns refund refunded refunds cancel canceled cancelled cancellation
        chargeback void voided remove removed removal delete deleted undo unlike unsubscribe""",
    ),
    (
        Action.REJECTION,
        """dislike disliked hide hid hidden downvote downvoted block blocked report reported dismiss
        dismissed mute muted reject""",
    ),
    (Action.SHOWN, "impression impressions exposure exposed shown displayed served sent skip skipped"),
    (Action.INTENT, "cart carted basket bag checkout failed declined rejected"),
    (
        Action.SAVE,
        """wish wishlist watchlist fav favorite favourite favorited favourited save saved bookmark bookmarked
        follow followed""",
    ),
    (
        Action.VIEW,
        """view views viewed click clicks clicked pv seen read open opened tap tapped select browse browsed
        visit visited watch watched play played listen listened stream streamed detail""",
    ),
)
# A conversion is never a guess, so each other word of its name must say nothing against it.
_CONVERSIONS = {
    Action.CONVERSION: """purchase purchased purchases buy bought order ordered orders transaction sale conversion
        booking booked subscribe subscribed like liked upvote upvoted""",
    Action.GOOD_RATING: "rate rated rating review reviewed",
}
_NEUTRAL = """item items product products complete completed confirm confirmed place placed created paid success
    successful submit submitted event ecommerce online store app in line new first repeat"""
_BY_NAME = {name: action for action, names in _NAMES.items() for name in names.split()}
_INTENT_WORDS = {word for action, words in _WORDS if action in ACTIONS["intent"] for word in words.split()}


def action_named(name: str) -> Action:
    """An event with no type is a conversion, as in a log without types."""
    if not name:
        return Action.CONVERSION
    if plain(name) in _BY_NAME:
        return _BY_NAME[plain(name)]
    words = set(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    for action, known in _WORDS:
        if words & set(known.split()):
            return Action.UNDO_INTENT if action is Action.UNDO_CONVERSION and words & _INTENT_WORDS else action
    for action, known in _CONVERSIONS.items():
        if words & set(known.split()) and words <= {*known.split(), *_NEUTRAL.split()}:
            return action
    return Action.OTHER
