"""A model as files. Nothing is pickled, and arrays are mapped rather than read."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import numpy as np
import pyarrow as pa
import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from recsys.bundle.folder import Generation, ModelFolder, Writer
from recsys.config import Config, parse
from recsys.data.dataset import Dataset, Findings, Schema
from recsys.data.entities import Items, Users
from recsys.data.features import Features
from recsys.data.ids import IdMap, IdType
from recsys.data.log import Clock, EventLog
from recsys.data.tensors import Tensors
from recsys.index.item_index import IndexFacts, ItemIndex
from recsys.pipeline.model import ItemState, Model
from recsys.pipeline.record import TrainingRecord
from recsys.ranking.ranker import Ranker, RankerShape
from recsys.retrieval.blend import Blend
from recsys.retrieval.towers import UserTower

Group = TypeVar("Group", bound=Tensors)
Network = TypeVar("Network", bound=nn.Module)


@dataclass(frozen=True)
class _Facts:
    config: Config
    schema: Schema
    findings: Findings
    record: TrainingRecord
    clock: Clock
    index: IndexFacts
    ranker: RankerShape | None
    user_id_type: IdType
    item_id_type: IdType


def save_model(model: Model, folder: ModelFolder, made_by: str, based_on: str | None = None) -> Generation:
    users, items, index = model.users, model.items, model.index
    shape = model.ranker.shape if model.ranker else None
    facts = _Facts(
        model.config,
        model.schema,
        model.data.findings,
        model.record,
        model.clock,
        index.facts,
        shape,
        users.ids.type,
        items.ids.type,
    )
    arrays: dict[str, Any] = {"items.in_catalogue": items.in_catalogue, "items.vectors": index.vectors}
    for name, table in (("users", users), ("items", items)):
        arrays |= {f"{name}.keys": table.ids.keys, f"{name}.order": table.ids.order}
        arrays |= _flatten(f"{name}.features", table.features)
    arrays |= _flatten("log", model.log) | _flatten("state", model.state)
    networks = {"user_tower": model.user_tower, "blend": model.blend, "ranker": model.ranker}
    weights = {name: network.state_dict() for name, network in networks.items() if network} | {
        "item_tower": model.item_tower
    }

    files: dict[str, Writer] = {f"{name}.npy": partial(_write_array, array) for name, array in arrays.items()}
    files |= {f"{name}.safetensors": partial(_write_weights, tensors) for name, tensors in weights.items()}
    files["titles.arrow"] = partial(_write_titles, items.titles)
    files["index.faiss"] = lambda path: path.write_bytes(index.serialised.data)
    return folder.commit(asdict(facts), files, made_by, based_on)


def load_model(folder: ModelFolder, generation: Generation, verify: bool) -> Model:
    document, paths = folder.open(generation, verify)
    facts = parse(_Facts, document)
    config, schema = facts.config, facts.schema

    def ids(name: str, type: IdType) -> IdMap:
        return IdMap(_read_array(paths, f"{name}.keys"), _read_array(paths, f"{name}.order"), type)

    def trained(name: str, network: Network) -> Network:
        network.load_state_dict(load_file(paths[f"{name}.safetensors"]))
        return network.eval().requires_grad_(False)

    titles = pa.ipc.open_file(pa.memory_map(str(paths["titles.arrow"]))).get_batch(0).column(0)
    in_catalogue, vectors = (
        torch.from_numpy(_read_array(paths, f"items.{name}")) for name in ("in_catalogue", "vectors")
    )
    with torch.random.fork_rng(devices=[]):  # building a network must not move the caller's random numbers
        shape = facts.ranker
        ranker = Ranker(schema.item_features, schema.user_features, shape, config.ranker) if shape else None
        user_tower = UserTower(schema.user_features, config.tower)
    users = Users(ids("users", facts.user_id_type), _gather(Features, paths, "users.features"))
    items = Items(ids("items", facts.item_id_type), _gather(Features, paths, "items.features"), in_catalogue, titles)
    return Model(
        config,
        Dataset(schema, facts.findings, users, items, _gather(EventLog, paths, "log")),
        facts.record,
        facts.clock,
        _gather(ItemState, paths, "state"),
        ItemIndex(vectors, facts.index, config.index, np.memmap(paths["index.faiss"], mode="r")),
        load_file(paths["item_tower.safetensors"]),
        trained("user_tower", user_tower),
        trained("blend", Blend(schema.repeats)),
        trained("ranker", ranker) if ranker else None,
    )


def _flatten(prefix: str, group: Tensors) -> dict[str, Tensor]:
    flat: dict[str, Tensor] = {}
    for entry in fields(group):
        name, value = f"{prefix}.{entry.name}", getattr(group, entry.name)
        flat |= _flatten(name, value) if isinstance(value, Tensors) else {name: value}
    return flat


def _gather(kind: type[Group], paths: Mapping[str, Path], prefix: str) -> Group:
    parts = {
        name: torch.from_numpy(_read_array(paths, f"{prefix}.{name}"))
        if hint is Tensor
        else _gather(hint, paths, f"{prefix}.{name}")
        for name, hint in get_type_hints(kind).items()
    }
    return kind(**parts)


def _read_array(paths: Mapping[str, Path], name: str) -> Any:
    # Copy-on-write: torch wants a writable array, and the file must never change.
    return np.asarray(np.load(paths[f"{name}.npy"], mmap_mode="c", allow_pickle=False))


def _write_array(array: Any, path: Path) -> None:
    with path.open("wb") as file:
        np.save(file, np.ascontiguousarray(array.numpy() if isinstance(array, Tensor) else array), allow_pickle=False)


def _write_weights(tensors: dict[str, Tensor], path: Path) -> None:
    path.write_bytes(save({name: tensor.contiguous() for name, tensor in tensors.items()}))


def _write_titles(titles: pa.Array, path: Path) -> None:
    batch = pa.record_batch({"title": titles.take(np.arange(len(titles)))})  # `take` drops hidden bytes
    with pa.ipc.new_file(str(path), batch.schema) as file:
        file.write_batch(batch)
