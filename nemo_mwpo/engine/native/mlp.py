"""The MLP (SwiGLU, GeGLU or squared ReLU) of a dense layer or a shared expert."""

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from nemo_mwpo.backends.kernels.elementwise import GatedActivation
from nemo_mwpo.engine.native.linear import parallel_linear
from nemo_mwpo.engine.native.pack_params import PackParams
from nemo_mwpo.models.native.architecture import Architecture


class FeedForward(torch.nn.Module):
    def __init__(self, config: TransformerConfig, model: Architecture, size: int, bias: bool) -> None:
        super().__init__()
        self.activation = model.activation
        outputs = 2 * size if model.is_gated else size
        self.linear_fc1 = parallel_linear(config, model.hidden_size, outputs, bias, column=True)
        self.linear_fc2 = parallel_linear(config, size, model.hidden_size, bias, column=False)

    def forward(self, hidden: Tensor, pack: PackParams) -> Tensor:
        """Takes and returns ``[tokens, 1, hidden]``. It accepts ``pack`` only to match `MoELayer`."""
        return self.linear_fc2(GatedActivation.apply(self.linear_fc1(hidden)[0], self.activation))[0]
