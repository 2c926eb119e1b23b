"""Starting, tracking and ending the processes of a launch."""
