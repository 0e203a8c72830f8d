"""Lightning, which ships as two packages: `lightning`, and `pytorch_lightning` with `lightning_fabric`."""

import functools
import importlib
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from torchferry._support.import_hook import ImportHook
from torchferry._support.library import Library, derives_from
from torchferry._support.patches import Function, Patches

_CLASSES, _SHARDING, _FABRIC = "its Trainer", "refusing a prefetcher that would not be sharded", "refusing Fabric"
_DATA_CONNECTOR = "trainer.connectors.data_connector"
TRAINERS = {
    package: Library(
        package,
        {
            _CLASSES: [
                f"{package}:LightningModule._call_batch_hook",
                f"{package}:Trainer._active_loop",
                f"{package}.strategies:DDPStrategy._setup_model",
                f"{package}.strategies:Strategy.batch_to_device",
                f"{package}.strategies:Strategy.process_dataloader",
            ],
            _SHARDING: [
                f"{package}.{_DATA_CONNECTOR}:_DataConnector._prepare_dataloader",
                f"{package}.{_DATA_CONNECTOR}:_DataConnector._requires_distributed_sampler",
            ],
        },
        oldest={_CLASSES: "2.2"},
    )
    for package in ("pytorch_lightning", "lightning.pytorch")
}
FABRICS = {
    package: Library(package, {_FABRIC: [f"{package}.connector:_Connector._set_parallel_devices_and_init_accelerator"]})
    for package in ("lightning.fabric", "lightning_fabric")
}

MOVERS = tuple(f"{package}.utilities.apply_func" for package in FABRICS)
MOVE_DATA_TO_DEVICE = "move_data_to_device"
COMPARED_RELEASES = ("2.2", "2.3", "2.4", "2.5", "2.6")  # with the drop-in


def fabric_package_for(package: str) -> str:
    """The top-level package from which the modules of `package` have their `move_data_to_device`."""
    return package.replace("pytorch_lightning", "lightning_fabric")


def loader_in(source: Any) -> Any:
    """The loader that `source` wraps if Fabric has set it up, and otherwise None."""
    is_wrapper = any(derives_from(type(source), package, "_FabricDataLoader") for package in FABRICS)
    return source._dataloader if is_wrapper else None


@functools.cache
def _installed() -> list[types.ModuleType]:
    """Importing either package takes over a logger that both share, so the one in use gets it back."""
    logger = getattr(sys.modules.get("lightning_utilities.core.rank_zero"), "log", None)
    is_in_use = any(sys.modules.get(name) for name in ("lightning", "lightning_fabric"))
    packages, errors = [], []
    for name in TRAINERS:  # if neither is in use yet, the last keeps the logger
        try:
            packages.append(importlib.import_module(name))
        except ImportError as error:
            errors.append(error)
    if not packages:
        message = "torchferry.lightning needs Lightning. Install it with `pip install lightning`."
        raise ImportError(message) from errors[-1]
    if is_in_use and logger is not None:
        vars(sys.modules["lightning_utilities.core.rank_zero"])["log"] = logger
    for package in packages:
        TRAINERS[package.__name__].require(_CLASSES)
    return packages[::-1]


def classes(path: str) -> tuple[Any, ...]:
    """The class at `path`, such as "strategies.DDPStrategy", from each package that is installed."""
    return tuple(map(operator.attrgetter(path), _installed()))


def joined_class(path: str) -> Any:
    """Each package accepts only its own classes, so ours derive from those of both."""
    return types.new_class(path.rpartition(".")[2], classes(path))


def _require_attributes(instance: object, *names: str) -> None:
    TRAINERS[_installed()[0].__name__].require_attributes(_CLASSES, instance, *names)


def latest_fetch(trainer: Any) -> object:
    """A value that changes with each batch that the running loop fetches. None if the user's code may have seen it."""
    loop = trainer.fit_loop if trainer.training else trainer._active_loop
    _require_attributes(loop, "_data_fetcher")
    if (fetcher := loop._data_fetcher) is None:
        return None
    _require_attributes(fetcher, "_combined_loader", "fetched")
    is_plain = type(fetcher._combined_loader) in classes("utilities.CombinedLoader")
    return (id(fetcher), fetcher.fetched) if is_plain else None


def batches_left_in_training_epoch(trainer: Any) -> float:
    """An epoch may have been resumed."""
    return float(trainer.num_training_batches - trainer.fit_loop.epoch_loop.batch_progress.current.ready)


def after_batch_transfer(trainer: Any, batch: Any, dataloader_idx: int) -> Any:
    """Calls the hook that the strategy's own `batch_to_device` ends with."""
    return trainer.lightning_module._call_batch_hook("on_after_batch_transfer", batch, dataloader_idx)


def tracks_batch_indices(trainer: Any, dataloader_idx: int) -> bool:
    """For a loader whose indices it cannot track, the prediction loop passes those of an earlier one."""
    _require_attributes(trainer.predict_loop, "_combined_loader")
    loader = trainer.predict_loop._combined_loader.flattened[dataloader_idx]
    return hasattr(getattr(loader, "batch_sampler", None), "seen_batch_indices")


def _wrap_in_ddp(strategy: Any, model: torch.nn.Module) -> DistributedDataParallel:
    return DistributedDataParallel(model, device_ids=strategy.determine_ddp_device_ids(), **strategy._ddp_kwargs)


def replace_cuda_by(device_type: str, trainer: Any) -> None:
    """Redirects, for the trainer's life, the two places where Lightning names CUDA outright."""
    strategy, precision = trainer.strategy, trainer.precision_plugin
    if any(type(strategy)._setup_model is ddp._setup_model for ddp in classes("strategies.DDPStrategy")):
        strategy._setup_model = functools.partial(_wrap_in_ddp, strategy)
    if isinstance(precision, classes("plugins.MixedPrecision")) and precision.device == "cuda":
        precision.device = device_type


@functools.cache
def check_before_sharding(check: Callable[[object, Callable[[object], bool]], None]) -> None:
    """From now on, `check` gets each loader of a Trainer on several ranks, and a function that says whether Lightning
    would put a DistributedSampler into a given DataLoader."""

    def checked(prepare: Function, connector: Any, dataloader: object, *args: Any, **kwargs: Any) -> Any:
        if connector.trainer.world_size > 1:
            check(dataloader, connector._requires_distributed_sampler)
        return prepare(connector, dataloader, *args, **kwargs)

    def patch(module: types.ModuleType) -> None:
        library = TRAINERS[module.__name__.removesuffix(f".{_DATA_CONNECTOR}")]
        if library.offers(_SHARDING, "If you pass a Trainer one, every rank gets all the data."):
            Patches().wrap(module._DataConnector, "_prepare_dataloader", checked)

    ImportHook([f"{package}.{_DATA_CONNECTOR}" for package in TRAINERS], patch).attach_and_catch_up()


@functools.cache
def check_fabrics_accelerator(check: Callable[[object], None]) -> None:
    """From now on, `check` gets the accelerator of each new Fabric."""

    def checked(choose: Function, connector: Any) -> None:
        choose(connector)
        check(connector.accelerator)

    def patch(module: types.ModuleType) -> None:
        if FABRICS[module.__name__.removesuffix(".connector")].offers(_FABRIC, "It would run on the CPU."):
            Patches().wrap(module._Connector, "_set_parallel_devices_and_init_accelerator", checked)

    ImportHook([f"{package}.connector" for package in FABRICS], patch).attach_and_catch_up()


def is_fetch(action: str) -> bool:
    """Whether this action of a profiler is a loop's wait for its loaders."""
    return action.startswith("[") and action.endswith("_next")
