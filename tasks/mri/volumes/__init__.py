"""From a scanner's volume to slices. Importing SimpleITK, nibabel and pydicom takes a second, which slices spare."""
