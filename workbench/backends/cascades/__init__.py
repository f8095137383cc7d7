"""Cascade scheduling, independent of the hardware: layers run interleaved, stripe by stripe.

A backend describes its layers as a `StepGraph`, and their costs and buffers as a `SegmentModel`.
"""
