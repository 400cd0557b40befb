"""Predicting likes on MovieLens-100K, beside two tuned peers: python benchmarks/clicks.py [recsys|lightgbm|deepctr]...

A rating of 4 or more is a 1. The last fifth of the ratings, by time, is the test. Each peer's settings and length of
training are chosen on the last tenth of the rest, and it then trains on all of that.
It needs lightgbm and scikit-learn.
"""

import sys
from itertools import product

import numpy as np
import pandas as pd
import torch
from common import deepctr, show
from movielens import movielens
from sklearn.metrics import log_loss, roc_auc_score

import recsys

SEEDS = (0, 1, 2)
TITLE_WORDS, BATCH = 200, 256


def split():
    ratings, films, people = movielens()
    rows = ratings.assign(label=(ratings.pop("rating") >= 4).astype(int)).sort_values("timestamp", kind="stable")
    late = rows.timestamp > rows.timestamp.quantile(0.8)
    return rows[~late], rows[late], films, people


def figures(labels, chances):
    bins = pd.DataFrame({"gap": chances - labels}).groupby(pd.qcut(chances, 10, duplicates="drop").codes).gap.sum()
    return {
        "auc": roc_auc_score(labels, chances),
        "log_loss": log_loss(labels, chances),
        "ece": bins.abs().sum() / len(labels),
    }


def ours(train, test, films, people):
    for seed in SEEDS:
        yield (
            recsys.train(train, films, people, seed=seed, verbose=False)
            .predict(test.drop(columns="label"))
            .score.to_numpy()
        )


def joined(train, test, films, people):
    """The same columns, as one table."""
    rows = pd.concat([train, test]).merge(films, how="left").merge(people, how="left")
    time, words = pd.to_datetime(rows.timestamp, unit="s"), films.movie_title.str.lower().str.findall(r"\w+")
    common = set(words.explode().value_counts().head(TITLE_WORDS).index)
    titles = dict(zip(films.item_id, ([word for word in title if word in common] for title in words), strict=True))
    return rows.assign(hour=time.dt.hour, weekday=time.dt.day_of_week, movie_title=rows.item_id.map(titles))


def lightgbm(train, test, films, people):
    import lightgbm

    rows, n_train = joined(train, test, films, people), len(train)
    flags = [rows[name].str.join("|").str.get_dummies().add_prefix(name) for name in ("genres", "movie_title")]
    table = pd.concat([rows.drop(columns=["label", "genres", "movie_title"]), *flags], axis=1)
    table = table.astype(dict.fromkeys(["user_id", "item_id", "gender", "occupation", "zip_code"], "category"))
    cut = n_train * 9 // 10

    def fit(settings, dropped, stop, rounds, **more):
        data = lightgbm.Dataset(table.drop(columns=dropped)[:stop], rows.label[:stop])
        usual = {
            "objective": "binary",
            "verbose": -1,
            "learning_rate": 0.05,
            "bagging_fraction": 0.8,
            "bagging_freq": 1,
        }
        checks = [data.create_valid(table.drop(columns=dropped)[cut:n_train], rows.label[cut:n_train])] * (stop == cut)
        return lightgbm.train(usual | {"min_data_per_group": 10, **settings}, data, rounds, checks, **more)

    tried = []
    leaving_out = ([], ["timestamp"], ["user_id", "zip_code", "timestamp", "hour", "weekday"])
    for leaves, smoothing, breadth, dropped in product((4, 16), (10, 50), (32, 400), leaving_out):
        settings = {"num_leaves": leaves, "cat_smooth": smoothing, "max_cat_threshold": breadth}
        model = fit(settings, dropped, cut, 1000, callbacks=[lightgbm.early_stopping(30, verbose=False)])
        tried.append((model.best_score["valid_0"]["binary_logloss"], model.best_iteration, settings, dropped))
    _, rounds, settings, dropped = min(tried, key=lambda entry: entry[0])
    print(f"LightGBM: {rounds} rounds of {settings}, without {dropped}", file=sys.stderr)
    for seed in SEEDS:
        yield fit(settings | {"seed": seed}, dropped, n_train, rounds).predict(table.drop(columns=dropped)[n_train:])


def deepctr_xdeepfm(train, test, films, people):
    inputs, network = deepctr("inputs"), deepctr("models.xdeepfm").xDeepFM
    rows, n_train = joined(train, test, films, people), len(train)
    rows = rows.assign(age=rows.age // 5, release_year=rows.release_year.fillna(0) // 3)
    labels, cut, columns = torch.tensor(rows.label.to_numpy()).float(), n_train * 9 // 10, {}
    for name in rows.columns.drop(["label", "timestamp"]):
        if name in ("genres", "movie_title"):
            entries = rows[name].explode()
            codes = pd.DataFrame({"code": pd.factorize(entries)[0] + 1, "place": entries.groupby(level=0).cumcount()})
            values = codes.pivot(columns="place", values="code").fillna(0).to_numpy()
            field = inputs.VarLenSparseFeat(inputs.SparseFeat(name, int(values.max()) + 1, 8), values.shape[1])
        else:
            values = pd.factorize(rows[name])[0][:, None]
            field = inputs.SparseFeat(name, int(values.max()) + 1, 8)
        columns[name] = field, torch.tensor(values).float()

    def fit(settings, dropped, stop, halves, seed, judged):
        """The predictions for the rows in `judged`, after each half of an epoch."""
        fields, values = zip(*(entry for name, entry in columns.items() if name not in dropped), strict=True)
        model, table = network(fields, fields, seed=seed, **settings), torch.cat(values, dim=1)
        solver = torch.optim.Adam(model.parameters(), 1e-3)
        for half in [half for _ in range(halves) for half in torch.randperm(stop).chunk(2)][:halves]:
            for batch in half.split(BATCH):
                chances = model.train()(table[batch]).squeeze(1)
                loss = torch.nn.functional.binary_cross_entropy(chances, labels[batch], reduction="sum")
                solver.zero_grad()
                (loss + model.get_regularization_loss()).backward()
                solver.step()
            with torch.no_grad():
                yield torch.cat([model.eval()(part) for part in table[judged].split(2048)]).squeeze(1).numpy()

    tried = []
    for decay, dropped in product((1e-3, 1e-1, 1.0), ([], ["user_id", "zip_code", "hour", "weekday"])):
        settings = {"cin_layer_size": (32, 32), "dnn_hidden_units": (128, 64), "l2_reg_embedding": decay}
        settings["l2_reg_linear"] = decay / 10
        for half, chances in enumerate(fit(settings, dropped, cut, 10, 0, slice(cut, n_train)), start=1):
            tried.append((log_loss(labels[cut:n_train], chances), half, settings, dropped))
    _, halves, settings, dropped = min(tried, key=lambda entry: entry[0])
    print(f"DeepCTR-Torch: {halves / 2} epochs of {settings}, without {dropped}", file=sys.stderr)
    for seed in SEEDS:
        *_, chances = fit(settings, dropped, n_train, halves, seed, slice(n_train, None))
        yield chances


if __name__ == "__main__":
    tables, contenders = split(), {"recsys": ours, "lightgbm": lightgbm, "deepctr": deepctr_xdeepfm}
    for name in sys.argv[1:] or contenders:
        runs = pd.DataFrame(
            figures(tables[1].label.to_numpy(), np.float64(chances)) for chances in contenders[name](*tables)
        )
        for statistic in ("mean", "min", "max"):
            show(f"{name}, {statistic}", **runs.agg(statistic))
