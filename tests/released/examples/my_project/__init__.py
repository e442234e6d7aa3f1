"""An environment, an encoder and an algorithm that live outside `pipeline`."""
