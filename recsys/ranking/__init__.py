"""The xDeepFM + CAN ranker and its signals."""
