"""Positions in the stream, the formats that they are saved in, and the state folder."""
