"""Keeps the Python names of earlier releases working. The program itself uses none of it."""
