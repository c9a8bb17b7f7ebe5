"""Running a model on its inputs, and applying measures to each layer's hidden states."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import count

from torch import Tensor, nn

from bamboo import UserError
from bamboo.analysis.inputs import ModelInputs
from bamboo.analysis.settings import AnalysisSettings
from bamboo.analysis.statistics import LayerMetrics
from bamboo.inference import Model
from model import ImageEncoder

ComputeMeasures = Callable[[Tensor], dict[str, Tensor]]  # (B, T, D) -> each measure's (B,) values


class LabeledModel(Model):
    """A loaded model with its legend label."""

    def __init__(self, name: str, label: str, cfg: AnalysisSettings) -> None:
        super().__init__(name, cfg.device, cfg.pixels, cfg.heads)
        self.label = label
        self.layer_by_layer = cfg.layer_by_layer

    def create_metrics(self, input_description: str = "") -> LayerMetrics:
        """Return a LayerMetrics that describes this model and has no values yet."""
        config = self.encoder.config
        return LayerMetrics(
            name=self.name,
            label=self.label,
            modality="images" if isinstance(self.encoder, ImageEncoder) else "text",
            objective=self.checkpoint.kind,
            shape=f"{config.depth} layers of width {config.width}",
            input_description=input_description,
        )


def map_models[Result](
    function: Callable[[LabeledModel], Result], cfg: AnalysisSettings
) -> list[Result]:
    """Return `function` of each of `cfg.models`. Only one model is in memory at a time."""
    names_and_labels = zip(cfg.models, cfg.labels, strict=True)
    return [function(LabeledModel(name, label, cfg)) for name, label in names_and_labels]


def map_layers[Result](
    model: LabeledModel, batch: Tensor, function: Callable[[Tensor], Result]
) -> list[Result]:
    """Return `function` of each layer's (B, T, D) hidden states, without the special tokens."""
    layer_numbers = count(1)

    def apply_function(hidden_states: Tensor) -> Result:
        layer = next(layer_numbers)
        if not hidden_states.square().sum().isfinite():
            raise UserError(
                f"the hidden states of {model.name} overflow or are NaN at layer {layer}"
            )
        return function(model.ordinary(hidden_states))

    return model.map_hidden_states(apply_function, batch, layer_by_layer=model.layer_by_layer)


def measure_hidden_states(
    model: LabeledModel, inputs: ModelInputs, compute_measures: ComputeMeasures
) -> LayerMetrics:
    """Return the values of `compute_measures` at each layer, for all of `inputs`."""
    metrics = model.create_metrics(inputs.description)
    for batch in inputs.iterate_batches():
        for layer, values in enumerate(map_layers(model, batch, compute_measures)):
            metrics.add(layer, values)
    return metrics


def measure_module_inputs[Module: nn.Module](
    model: LabeledModel,
    inputs: ModelInputs,
    module_class: type[Module],
    compute_measures: Callable[[Module, Tensor, Tensor | None], dict[str, Tensor]],
) -> LayerMetrics:
    """Return `compute_measures(module, x, mask)` for the call of each block's `module_class`."""
    modules = [module for module in model.encoder.modules() if isinstance(module, module_class)]
    if not modules:
        raise UserError(
            f"this figure measures {module_class.__name__}, which the"
            f" {model.encoder.config.block} block of {model.name} lacks"
        )
    pending_values = []

    def record_values(module: Module, arguments: tuple[Tensor, Tensor | None]) -> None:
        pending_values.append(compute_measures(module, *arguments))

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(record_values))
        # When a block returns, the hook of its module has just run.
        return measure_hidden_states(model, inputs, lambda _: pending_values.pop())
