$schema: https://raw.githubusercontent.com/cytomine/cytomine/main/app-engine/src/main/resources/schemas/tasks/task.v0.json
name: histolink prelabel
name_short: histolink_prelabel
namespace: org.histolink.prelabel
version: 0.1.0
description: Outlines nuclei for pathologists to correct. For research only.
authors:
- first_name: histolink
  last_name: maintainers
  organization: histolink
  email: histolink@example.org
configuration:
  input_folder: /inputs
  output_folder: /outputs
  resources:
    cpus: 2
    ram: 4Gi
    gpus: 0
inputs:
  image:
    display_name: Image or region
    description: An annotation, or an image that is one file.
    type: image
    optional: false
  marker:
    display_name: Marker
    description: Also class the nuclei for this marker.
    type:
      id: enumeration
      values:
      - er
      - pr
      - ki67
      - her2
      - til
      - none
    optional: true
  mpp:
    display_name: Microns per pixel
    description: About 0.25 at 40x and 0.5 at 20x. A task is not told the image's
      own.
    type: number
    optional: false
  profile:
    display_name: Profile
    description: default corrects for light and background; published does not.
    type:
      id: enumeration
      values:
      - default
      - published
    optional: true
    default: default
  all_tumour:
    display_name: All tissue is tumour
    description: Score a whole slide, any control on it included.
    type: boolean
    optional: true
    default: false
outputs:
  nuclei:
    display_name: Nuclei
    description: Their outlines; none where they are too many for the engine.
    type:
      id: array
      subtype: geometry
    dependencies:
      derived_from: inputs/image
  summary:
    display_name: Summary
    description: The scores in one line.
    type: string
  scores:
    display_name: Scores
    description: A CSV table.
    type: file
  overlay:
    display_name: Overlay
    description: The outlines in their classes' colours, or a heat map where they
      are too many.
    type: image
  report:
    display_name: Report
    description: An HTML page.
    type: file
  cells:
    display_name: Cell file
    description: GeoParquet, with every nucleus and its class.
    type: file
