"""Other projects' names and signatures, so that moving to trainio is a changed import."""
