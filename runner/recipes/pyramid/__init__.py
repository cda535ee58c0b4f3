"""Pyramid Flow: flow matching in stages of rising resolution, with older frames shown more coarsely."""
