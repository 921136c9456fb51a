"""What the three networks have in common."""

from torch import Tensor, nn


class Classifier(nn.Module):
    """`features` gives the last feature map, which Grad-CAM reads, and `head` turns that into one logit."""

    features: nn.Sequential
    head: nn.Module

    def forward(self, batch: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(batch))
        return logits
