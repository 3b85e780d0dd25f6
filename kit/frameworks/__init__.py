"""What the frames of torch and of each framework mean. No module here imports the framework that it describes."""
