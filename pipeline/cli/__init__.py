"""The Hydra front end. Only this package imports Hydra."""
