"""Executes a W&B sweep file with a W&B agent, locally (`sweep`), or as a Slurm job array (`slurm`).

All three start each run as a `trial` command. torch and Lightning are imported only when a trial calls `fit`.
"""
