"""The front end that takes the flags and files of `mlagents-learn`."""
