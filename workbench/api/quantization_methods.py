"""The methods of `Model` that quantize it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from workbench.api.base import ModelBase
from workbench.api.options import check_keywords
from workbench.data.options import InputOptions, Normalize
from workbench.graph import Network, Op
from workbench.targets.target import Target, resolve_target
from workbench.utils.notebook_progress import show_notebook_progress

if TYPE_CHECKING:
    from workbench.analysis.sensitivity import Sensitivity
    from workbench.transforms.quantize.search import DeviceCost


class QuantizationMethods(ModelBase):
    @check_keywords
    def quantize(
        self,
        samples: Any = None,
        *,
        activations: str = "int8",
        weights: str = "int8",
        calibration: str = "minmax",
        percentile: float | None = None,
        equalize: bool = True,
        correct_bias: bool = True,
        keep_float: int | str | Iterable[int | str] = (),
        op_activations: Mapping[Any, str] | None = None,
        op_weights: Mapping[Any, str] | None = None,
        float_io: bool = False,
        min_snr_db: float | None = None,
        target: Target | str | None = None,
        normalize: Normalize | None = None,
        resize: str | None = None,
        channel_order: str | None = None,
        frontend: Any = None,
    ) -> Self:
        """Quantize this float model, or turn this uint8 model into int8, and measure the result.

        Args:
            samples: The calibration data: a directory, a .npy or .npz file, an array, or an
                iterable of inputs. It is read once. A uint8 model needs none.
            activations: "int8" or "int16".
            weights: "int8", or "int4" for each op that has a kernel for them on `target`.
            calibration: "minmax", "percentile" to clip outliers, or "mse" to clip each range where
                the squared error is least.
            percentile: The percentage of values that "percentile" keeps. The default is 99.99.
            equalize: If true, equalize channel ranges across layers, where that helps on held-out
                samples.
            correct_bias: If true, cancel the mean error of rounded weights, on the same condition.
            keep_float: The ops to leave in float, by index, type or name in this model's `ops`.
            op_activations: The exceptions to `activations`, such as `{3: "int16"}`. The keys are as
                for `keep_float`.
            op_weights: The exceptions to `weights`, in the same form.
            float_io: If true, the model's inputs and outputs stay in float.
            min_snr_db: The signal-to-noise ratio that every output must reach, also on held-out
                samples. The cheapest mix of types that does so on `target` is searched for.
            target: A CPU's name or a `Target`. By default the kernels must exist on every CPU, and
                costs are estimated for a Cortex-M4.
            normalize, resize, channel_order, frontend: As for `prepare`. A model without
                normalization metadata stores `normalize`.

        Returns:
            The quantized model. Its `transform_result` has the measured signal-to-noise ratio.

        Raises:
            BudgetError: No mix reaches `min_snr_db` on `target`. The message gives the best.
            InputError: An option is invalid, or `samples` has no usable sample.
            UnsupportedError: The model cannot be quantized, or `target` runs no mix.
        """
        from workbench.transforms.quantize import quantize
        from workbench.transforms.quantize.options import QuantizeOptions

        options = QuantizeOptions(
            activations=activations,
            weights=weights,
            calibration=calibration,
            percentile=percentile,
            equalize=equalize,
            correct_bias=correct_bias,
            keep_float=keep_float,
            op_activations=op_activations,
            op_weights=op_weights,
            float_io=float_io,
            min_snr_db=min_snr_db,
            target=resolve_target(target),
        )
        input_options = InputOptions(normalize, resize, channel_order, frontend)
        with show_notebook_progress("Quantizing"):
            model = self.get_tflite_model()
            model.validate()
            options = replace(options, source_ops=self._map_source_ops())
            result = quantize(model.network, samples, options, input_options, self._estimate_cost)
        return self._derive_model(result.network, self.user_labels, transform_result=result)

    def _map_source_ops(self) -> dict[int, Op] | None:
        """Return this model's op for each op index of its conversion, or None if it is .tflite."""
        from workbench.transforms.convert.result import ConversionResult

        if (model := self.get_tflite_model()) is self:
            return None
        assert isinstance(model.transform_result, ConversionResult)
        origins = model.transform_result.translation.origins
        # Only the copy of an input or a constant to an output has no origin.
        return {op.index: origin or replace(op, index=-1) for op, origin in origins.items()}

    def _estimate_cost(self, network: Network, target: Target) -> "DeviceCost":
        from workbench.api.fit import check_fit
        from workbench.transforms.quantize.search import DeviceCost

        fit = check_fit(self._derive_model(network, self.user_labels), target)
        verdicts = {"RAM": fit.fits_ram, "flash": fit.fits_flash}
        return DeviceCost(
            fit.ram_bytes,
            fit.flash_bytes,
            fit.cycles.typical if fit.cycles else None,
            tuple(memory for memory, fits in verdicts.items() if fits is False),
            next((str(problem) for problem in fit.problems if problem.is_blocking), ""),
        )

    @check_keywords
    def sensitivity(
        self,
        samples: Any,
        *,
        activations: str = "int8",
        weights: str = "int8",
        calibration: str = "minmax",
        percentile: float | None = None,
        equalize: bool = True,
        correct_bias: bool = True,
        normalize: Normalize | None = None,
        resize: str | None = None,
        channel_order: str | None = None,
        frontend: Any = None,
        trials: int = 32,
    ) -> "Sensitivity":
        """Rank this float model's ops by the output error that quantizing each one alone causes.

        Args:
            samples, activations, weights, calibration, percentile: As for `quantize`.
            equalize, correct_bias: As for `quantize`.
            normalize, resize, channel_order, frontend: As for `prepare`.
            trials: The number of samples to run for each op. Calibration uses all samples.

        Returns:
            The SNR and the top-1 change for each op.

        Raises:
            InputError: An option is invalid, or the model has no op that can be quantized.
        """
        from workbench.analysis.sensitivity import measure_sensitivity
        from workbench.transforms.quantize.options import QuantizeOptions

        options = QuantizeOptions(
            activations=activations,
            weights=weights,
            calibration=calibration,
            percentile=percentile,
            equalize=equalize,
            correct_bias=correct_bias,
        )
        input_options = InputOptions(normalize, resize, channel_order, frontend)
        with show_notebook_progress("Measuring sensitivity"):
            network = self.get_tflite_model().network
            options = replace(options, source_ops=self._map_source_ops())
            return measure_sensitivity(
                network, samples, options, input_options, trials, self.format
            )
