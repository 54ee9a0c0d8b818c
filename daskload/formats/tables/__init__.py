"""Makes fields from the columns of an Arrow table, whichever file or memory they came from.

column_choice, field_specs    check what the user asks for, in `columns=` and `fields=`
matrix_readers, table         choose a reader for each field, and make a `Source` of them
matrices, hashing, labels,    are the readers, each from an Arrow batch to `Entries` or `Values`
field_readers, file_names
widening                      gives a field one type in all files
in_memory, records            present pandas, dicts of arrays and lists of dicts as Arrow
checks                        turns a reader's result into a column, where no job converts it
"""
