"""shapewise"""
