# Every default lives in this folder. Any key can be set on the command line, with or without a +.
defaults:
  - _self_
  - env: dungeon
  - algo: coma
  - optional curriculum: ${env} # the environment's own lessons, where it has some
  - optional copies: ${algo}_${env} # the number of copies, where a learner has its own
  - preset: null # tuned settings for one algorithm and one task
  - launcher: null # where a sweep's jobs run; in sequence by default
  - search: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - override hydra/help: pipeline

# What to do: train, steer, evaluate, explain, export, bots, record, tournament, import, inspect,
# report, sync, ui, runs or prune
stage: train

seed: 0 # seeds the networks, the sampling and the environment
max_steps: 500000 # the budget of each behaviour; a step is one decision of one agent
max_ticks: null # a budget in environment steps, summed over the copies, in place of max_steps
summary_freq: 10000 # steps between two points of a curve

# RUN is a run's folder or its MLflow id. All but resume also take RUN@best, RUN@STEP or a file.
resume: null # a run or a sweep to go on with
repeat: null # a run that a new one repeats, with its seed, its steering and its resumes
fork: null # a checkpoint, as RUN@STEP, that a new run goes on from with all its state
init_from: null # a run whose weights a new run starts from
init_changes: {} # by sensor, the places of the values that it has gained or lost since that run
continue_from: null # one of ML-Agents' runs, whose steps and lessons are taken too
run: null # the run that another stage works on
trust: false # lets a run that was fetched from a server import code and start programs
demos: null # recordings for auto, sac, masac, offline, bc or stage=inspect: .demo files or Minari's
steady_steering: false # models sample their buttons but not their sticks; max_action_change sets it

checkpoint_interval: 500000 # steps between two checkpoints
checkpoint_minutes: 10 # the most minutes between two checkpoints
keep_checkpoints: 5 # how many of the newest are kept, besides the best; 0 keeps all

experiment: ${oc.env:MLFLOW_EXPERIMENT_NAME,pipeline} # the MLflow experiment
run_name: null # the run's name; by default the algorithm and the environment
output_dir: outputs # the run folders, and the store unless MLFLOW_TRACKING_URI is set
tracking:
  mode: live # offline only writes the run's journal, for stage=sync to send later
  patience: 120 # seconds to wait for MLflow once training has ended

device: auto # cpu, cuda or cuda:N; auto takes a GPU only where it is the faster
threads: null # the networks' threads; by default one, or one a core for a large network
fast_paths: true # false runs each gradient step as plain torch in float32, which is slower
# lockstep takes turns at playing and learning, overlap plays on during an update, and ray plays
# on the machines of a Ray cluster.
rollout: lockstep
max_lag: 0.5 # with overlap or ray, how far play may run ahead of an on-policy learner, in buffers
ray:
  address: null # the cluster's head; by default RAY_ADDRESS, or else a cluster on this machine
  collectors: null # how many, each with env.num_envs copies; by default they fill the cluster
  cpus: 1.0 # the cores that Ray reserves for each collector

callbacks: null # your own hooks into the run, as [package.module.Class]
# Numbers that move as the run trains, from their own value: schedules.algo.beta.cosine=0, or
# linear, or points=[[STEP,VALUE],...]. Any that stage=steer can change may have one.
schedules: {}

# On separate episodes, at the curriculum's hardest setting.
evaluation:
  interval: 50000 # steps between two evaluations; 0 for none during training
  episodes: 32 # episodes in each evaluation during training
  final_episodes: 200 # episodes in the last evaluation; 0 for none
  deterministic: false # true takes the likeliest action, which can get stuck where sampling does not
  metric: null # one of the game's statistics, which then is the score in place of the return
  kwargs: {} # the game's arguments or parameters for evaluation alone, such as split: test
  target: null # stop once an evaluation scores this
  pass_mark: null # stage=evaluate exits with the code 3 if the score is below this
  stop_seconds: 10 # the longest that a stopped run plays on for its score; 0 for not at all
  max_ticks: 100000 # give up on episodes when none has ended for this long
  gif: true # record a GIF of the trained agents, if the environment renders

# Changes to `algo` for single behaviours: behaviors.NAME.learning_rate=1e-3.
# For another algorithm altogether: algo@behaviors.NAME=ppo.
behaviors: {}

curriculum:
  parameters: {} # for the whole run: a number or a sampler, by name
  lessons: {} # lists of lessons, by name; see curriculum/dungeon.yaml
  auto: null # difficulty that follows success; curriculum=auto turns it on
  revisit: 0.0 # the share of episodes that go back to an earlier lesson

episodes: null # for stage=evaluate, record, bots and a tournament's pairs: 100; for explain: 20
lesson: {} # for resume and stage=steer: the lesson to go to, as lesson.LIST=number or name
teammates: null # for stage=evaluate: a run or ONNX file that plays every second member of a team
levels: {} # for stage=bots, as NAME: 0 (the worst score) to 1; by default those in blocks.yaml
players: [] # for stage=tournament: runs, checkpoints, ONNX files, module:function or random
delete: false # for stage=prune, which otherwise only shows what would go
port: null # the port of stage=ui, by default 5000 or the next that is free; a report links to it
report:
  metric: Evaluation/Return # the curve that runs are compared by
  target: null # for steps to a target; by default 90% of the way from the worst score to the best
  x: steps # what curves are drawn against: steps, ticks or seconds
  # A run is chosen by its id, its name, or settings that it has, as in "algo.name=ppo seed=0".
  runs: [] # the runs to compare; by default all
  exclude: [] # the runs to leave out
  labels: {} # what to call settings, as NAME: a choice of their runs

repeats: 1 # seeds that each job of a sweep or search is scored over
confirmations: 3 # fresh seeds that a search's winner is scored on again

hydra:
  run:
    dir: . # each run makes its own folder
  output_subdir: null
  job:
    chdir: false
