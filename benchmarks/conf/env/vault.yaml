defaults:
  - gym
  - _self_

id: vault.Vault
difficulty:
  rooms: {easy: 1, target: 24}
  locks: {easy: 1, target: 8}
  presses: {easy: 1, target: 3}
