"""Copies a run's metrics to TensorBoard, Weights & Biases or MLflow. It runs in the job, not in the workers."""
