"""An encoder of your own. It must have a `width`, and export to ONNX opset 9."""

from torch import Tensor, nn

from pipeline.data.specs import Sensor


class Gated(nn.Module):
    def __init__(self, sensor: Sensor, hidden_units: int) -> None:
        super().__init__()
        self.width = hidden_units
        self.value = nn.Linear(sensor.shape[0], hidden_units)
        self.gate = nn.Linear(sensor.shape[0], hidden_units)

    def forward(self, x: Tensor) -> Tensor:
        return self.value(x).tanh() * self.gate(x).sigmoid()
