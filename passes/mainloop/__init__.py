"""The passes that pipeline the mainloop."""
