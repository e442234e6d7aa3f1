"""An environment, an encoder, an algorithm, a critic and a loss that live outside `pipeline`."""
