"""The scripts that runner is measured against. They share its networks, and none of its loop."""
