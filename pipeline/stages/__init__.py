"""What a command can do: train, evaluate, export, record, report and so on."""
