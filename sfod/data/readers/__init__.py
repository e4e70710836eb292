"""One reader for each annotation format, each taking the files as they are downloaded."""
