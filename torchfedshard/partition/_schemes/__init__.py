"""The schemes: functions from labels to a partition."""
