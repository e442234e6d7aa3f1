# @package hydra.help
defaults:
  - default

app_name: pipeline
template: |
  pipeline: reinforcement learning for Unity, Gymnasium and PettingZoo, tracked in MLflow.

  == Examples ==
  python -m pipeline +algo=coma
  python -m pipeline -m +algo=ppo,coma seed=0,1,2
  python -m pipeline +algo=ppo env=gym env.id=CartPole-v1 max_steps=2e5
  python -m pipeline +algo=sac env=gym env.id=Pendulum-v1 max_steps=2e4
  python -m pipeline +algo=coma env=pettingzoo env.id=mpe2.simple_spread_v4
  python -m pipeline +algo=coma env=unity env.path=Builds/Game
  python -m pipeline +algo=auto env=unity env.path=Builds/Game demos=PATH
  python -m pipeline +algo=offline demos=PATH
  python -m pipeline resume=RUN
  python -m pipeline stage=evaluate run=RUN
  python -m pipeline stage=explain run=RUN
  python -m pipeline stage=ui
  python -m pipeline.learn config.yaml --run-id=x --env=Builds/Game

  == Groups (choose one of each as group=name) ==
  $APP_CONFIG_GROUPS

  == Settings (change any as key=value) ==
  $CONFIG
  Hydra's own options: --hydra-help
