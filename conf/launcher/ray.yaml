# @package _global_
# On a running Ray cluster. Needs pip install ".[ray]" on every node.
defaults:
  - override /hydra/launcher: ray

hydra:
  launcher:
    ray:
      init:
        address: ${oc.env:RAY_ADDRESS,auto} # auto finds the cluster that this machine is part of
        object_store_memory: null # Ray refuses any value when it joins a cluster
        runtime_env: # Workers inherit no variables. This way no password is saved with the sweep.
          env_vars: ${mlflow_variables:}
      remote:
        num_cpus: 1 # for each job
        num_gpus: 0 # a fraction lets jobs share one
