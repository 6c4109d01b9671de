"""Reading a user's directory or label table. The entry point is `reader.read_labeled_files`.

detection                   decides whether the labels are in tables or in directory names
class_directories           reads labels and splits from directory names
label_tables, columns       read labels from a table, and infer the roles of its columns
csv_parser, path_resolver   parse a table, and resolve its cells to files
groups                      finds the groups that columns, subdirectories and file names declare
exclusions                  prunes masks and saved models, and rejects unsupported formats
review                      defines the format of the directory that --sort-into writes
scan_result                 holds the result of a scan, and describes the files that it skipped
filesystem                  lists directories, and classifies files and directories by name
attribute_tables            reads class attributes for zero-shot classification
"""
