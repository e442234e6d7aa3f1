# ML-Agents' name for coma.
defaults:
  - coma
