"""Giving each input its split, so that nothing leaks from train into val or test."""
