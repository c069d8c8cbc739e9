"""Readers for the files of htsim and LogGOPSim."""
