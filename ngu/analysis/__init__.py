"""Reading run folders, and the arithmetic that the report, the profile and the simulator share."""
