"""The scales that divide keys and multiply queries, and the file that holds measured ones."""
