"""What the runtime knows of an NPU. No torch in this file, `chips` or `description`."""
