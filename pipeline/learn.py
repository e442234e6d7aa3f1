"""`python -m pipeline.learn`, which is also installed as `pipeline-learn`."""

from pipeline.mlagents.main import main

if __name__ == "__main__":
    main()
