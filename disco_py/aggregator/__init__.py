"""The server that coordinates rounds. torch stays out of its process: a worker does that part."""
