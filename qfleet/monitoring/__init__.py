"""What a run tells other tools: TensorBoard, and Prometheus through Ray."""
