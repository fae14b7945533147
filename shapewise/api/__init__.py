"""What `shapewise` exports: compiled programs, traced functions and the ops."""
