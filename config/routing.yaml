# A department with rules. docs/routing.md explains them.
dicom: {host: 192.0.2.10, port: 11112}
peers:
  pacs: {ae_title: PACS, host: pacs.example.org, port: 104}
  research: {ae_title: XNAT, host: 192.0.2.8, port: 8104}
  emergency: {ae_title: ED_CT, host: 192.0.2.21}

# These are the defaults for every rule.
send_to: [pacs]
hold_older_than_days: 30  # results of older studies, such as priors, wait for `parenchyma studies release`

# The first rule that selects a series decides.
rules:
  - name: test patients
    match:
      PatientName: ["TEST^*", "PHANTOM*"]
    analyzers: []

  - name: trial
    match:
      StudyDescription: "*COPD trial*"
    send_to: [research]
    research_scores: true
    hold_older_than_days: never

  - name: emergency
    match:
      calling_ae_title: ED_CT
    priority: 10
    notify_declined: true

  - name: chest CT
    match:
      BodyPartExamined: [CHEST, {present: false}]
      PatientAge: {min: 18Y}
      SliceThickness: {max: 2.5}
    exclude:
      SeriesDescription: "*biopsy*"
    analyzers: [copd_prm, lung_density, lung_volumes]
