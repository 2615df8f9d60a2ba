"""Tools for sizing and testing a fleet: traces, analysis, simulation, replay and benchmarks."""
