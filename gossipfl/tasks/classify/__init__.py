"""The built-in models of images and tables: how they are made, trained and used."""
