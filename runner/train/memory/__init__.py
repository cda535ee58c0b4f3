"""What a run needs of one device, worked out from the real networks without their memory."""
