"""`python -m pipeline.learn`, which is also installed as `pipeline-learn`."""

from pipeline.cli.learn import main

if __name__ == "__main__":
    main()
