"""Reasons and forecasts for people, worked out from the policy's own answers."""
