import warnings
from collections.abc import Callable
from typing import Any

from torchferry._adapters import lightning
from torchferry._support.arguments import DType, SkipKeys, key_tuple
from torchferry._transfer.sink import Sink


class PredictionWriter(lightning.joined_class("callbacks.BasePredictionWriter")):  # type: ignore[misc]
    """Calls `write(prediction, batch_indices, batch_idx, dataloader_idx)` for each batch, in order, on a `Sink`.

    The prediction is on the CPU with its final values, and the loop does not wait for it. `batch_indices` lists the
    batch's samples, or is None if the loader has no batch sampler. All is written before `Trainer.predict` returns,
    and an error in `write` is raised from there. Pass `return_predictions=False`, or Lightning downloads each
    prediction again and waits for it. The other arguments are those of `Sink`.

    Examples:
        >>> import lightning, torch, torchferry as ferry
        >>> writer = ferry.lightning.PredictionWriter(lambda rows, indices, batch, _: torch.save(rows, f"{batch}.pt"))
        >>> trainer = lightning.Trainer(callbacks=[writer], barebones=True)
    """

    def __init__(
        self,
        write: Callable[[Any, list[Any] | None, int, int], object],
        *,
        depth: int = 4,
        dtype: DType = None,
        skip_keys: SkipKeys = (),
    ) -> None:
        super().__init__("batch")
        self._write = write
        self._options: dict[str, Any] = {"depth": depth, "dtype": dtype, "skip_keys": key_tuple(skip_keys)}
        Sink(write, **self._options).close()  # reports a bad argument now
        # A sink lives for one run, so that the trainer can be pickled for a spawned process.
        self._sink: Sink | None = None

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._sink = Sink(self._write, **self._options)

    def write_on_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        prediction: Any,
        batch_indices: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        assert self._sink is not None
        is_tracked = lightning.tracks_batch_indices(trainer, dataloader_idx)
        indices = list(batch_indices) if is_tracked and batch_indices else None
        self._sink.put(prediction, indices, batch_idx, dataloader_idx)

    def on_predict_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        try:
            self._close()
        except Exception as error:  # it must not hide the exception that stopped the run
            warnings.warn(f"A prediction was not written: {error!r}", stacklevel=1)

    def _close(self) -> None:
        sink, self._sink = self._sink, None
        if sink is not None:
            sink.close()
