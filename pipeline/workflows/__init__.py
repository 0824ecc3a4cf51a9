"""What each command does, a folder for each, and the driver that stores their results."""
