"""Reads the frames of clips, of animations and of folders of images."""
