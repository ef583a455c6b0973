"""Facies models for GANSim: reading them, and their maps, wells and labels."""
